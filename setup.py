from pathlib import Path

from setuptools import find_namespace_packages, setup

ROOT = Path(__file__).parent
CONFIGS = [f"hfgen.configs.{folder.name}" for folder in (ROOT / "configs").iterdir() if folder.is_dir()]
EXTRAS = {
    "demo": ["gradio>=6.34"],
    "eval": ["transformers>=5"],
    "lora": ["peft>=0.22"],
    "onnx": ["onnx>=1.24", "onnxruntime>=1.32", "onnxscript>=0.7"],
    "tiff": ["tifffile>=2024.8", "imagecodecs>=2024.9"],
    "fields": ["cf-units>=3.3", "h5netcdf>=1.4", "h5py>=3.11", "netCDF4>=1.7", "xarray>=2025.1", "zarr>=3"],
    "meshes": ["scikit-image>=0.24", "trimesh>=4"],
}
ALL = [requirement for extra in EXTRAS.values() for requirement in extra]

setup(
    name="hfgen",
    version="0.2.0",
    description="Train generative models on the Hugging Face stack",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[*find_namespace_packages(include=["hfgen", "hfgen.*"], exclude=["*.__pycache__"]), *CONFIGS],
    package_dir={"hfgen": "hfgen", "hfgen.configs": "configs"},
    package_data={"hfgen": ["py.typed"], "hfgen.data.builtin": ["*.npz", "*.txt"], "": ["*.yaml"]},
    install_requires=[
        "torch>=2.11",
        "accelerate>=1.12",
        "braceexpand>=0.1.7",
        "diffusers>=0.42.1",
        "datasets>=4.8.5",
        "huggingface_hub>=1.32",
        "filelock>=3.13",
        "fsspec>=2024.6",
        "matplotlib>=3.8",
        "numpy>=1.26",
        "packaging>=23",
        "pillow>=11",
        "psutil>=5.9",
        "pyarrow>=23",
        "pydantic>=2.9",
        "pyyaml>=6",
        "safetensors>=0.8",
        "scipy>=1.13",
        "tenacity>=8.3",
        "tensorboard>=2.18",
        "tqdm>=4.66",
    ],
    extras_require={
        **EXTRAS,
        "all": ALL,
        "inception": ["torch-fidelity>=0.4"],  # not in all: it needs a torchvision built for the installed torch
        "dev": [
            *ALL,
            "build",
            "hypothesis",
            "import-linter>=2.18",
            "mypy",
            "playwright",
            "prdc",
            "pybvh>=0.9,<0.10",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools>=77",
            "trackio",
            "triton>=3.6; sys_platform == 'linux'",  # a GPU build of torch brings its own
            "types-psutil",
            "types-PyYAML",
            "types-tqdm",
            "wandb",
        ],
    },
    entry_points={"console_scripts": ["hfgen = hfgen.cli:main"]},
)
