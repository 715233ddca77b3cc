"""Run exports' cards from the Hub where some packages cannot be imported: BLOCKED,... REPO_ID ...

Each card's own example runs first. Then the line of code in `<name>.txt` is evaluated, and saved as `<name>.npy`.
"""

import re
import sys
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    sys.modules.update(dict.fromkeys(sys.argv[1].split(",")))
    from huggingface_hub import hf_hub_download

    for repo_id in sys.argv[2:]:
        card, names, name = Path(hf_hub_download(repo_id, "README.md")).read_text(), {}, Path(repo_id).name
        exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], names)
        Path("sample.png").rename(f"{name}.png")
        np.save(f"{name}.npy", np.asarray(eval(Path(f"{name}.txt").read_text(), {"np": np} | names)))
