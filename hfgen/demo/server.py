"""Serving the page to this machine alone."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.request import getproxies

from accelerate.utils import patch_environment
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware

from hfgen.demo import page
from hfgen.errors import UserError
from hfgen.pipelines.image import ImagePipeline

HOST, MAX_UPLOAD = "127.0.0.1", "25mb"


@contextmanager
def serving(pipeline: ImagePipeline, name: str, port: int | None) -> Iterator[str]:
    """Yield the page's address. Uploads and samples lie in a private folder, which is then deleted."""
    # Gradio calls its own server at the start, which must not go through a proxy.
    os.environ["no_proxy"] = f"{HOST},{getproxies().get('no', '')}"
    with tempfile.TemporaryDirectory(prefix="hfgen-demo-") as folder, patch_environment(GRADIO_TEMP_DIR=folder):
        blocks = page.build(pipeline, name)
        try:
            _, url, _ = blocks.launch(  # every switch is stated, since Gradio would take it from the environment
                server_name=HOST,
                server_port=port,
                share=False,
                mcp_server=False,
                ssr_mode=False,
                run_history=False,
                enable_monitoring=False,
                max_file_size=MAX_UPLOAD,
                # Another site could otherwise reach the page by pointing its own name at this machine.
                app_kwargs={"middleware": [Middleware(TrustedHostMiddleware, allowed_hosts=[HOST, "localhost"])]},
                footer_links=[],
                css=page.CSS,
                quiet=True,
                prevent_thread_lock=True,
            )
        except OSError:
            raise UserError(f"Cannot listen on port {port or 7860}. Choose another with --port.") from None
        try:
            yield url
        finally:
            blocks.close(verbose=False)
