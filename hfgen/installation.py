"""What must be settled before Diffusers is imported.

pip may upgrade `huggingface_hub` for hfgen beyond what an installed `transformers` accepts. Diffusers imports that
package whenever it is there, and would then fail, even in a run that has no use for it.
"""

import sys
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


def hide_broken_transformers() -> None:
    """To Diffusers, it and `peft` are then not installed."""
    if "transformers" not in sys.modules and _rejects_the_hub_client():
        sys.modules.update(dict.fromkeys(("transformers", "peft")))  # type: ignore[arg-type]


def install_command(package: str) -> str:
    """For a message about `transformers`, or about a package that needs it."""
    if not _rejects_the_hub_client():
        return f"pip install {package}"
    return f"pip install -U {' '.join(dict.fromkeys((package, 'transformers')))}"


def _rejects_the_hub_client() -> bool:
    try:
        requirements, version = metadata.requires("transformers") or [], metadata.version("huggingface_hub")
    except metadata.PackageNotFoundError:
        return False
    return any(
        canonicalize_name(own.name) == "huggingface-hub" and not own.specifier.contains(version, prereleases=True)
        for own in (Requirement(line) for line in requirements if ";" not in line)
    )
