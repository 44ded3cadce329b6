from setuptools import find_packages, setup

# Only `jax2tf` is installed: a top-level `primitives` would clash with users' own files.
FOLDERS = {
    "jax2tf": "jax2tf",
    "jax2tf.primitives": "primitives",
    "jax2tf._call_tf": "call_tf",
    "jax2tf.saved_models": "saved_models",
}

EXTRAS = {
    "serve": [
        *("grpcio", "grpcio-health-checking", "grpcio-reflection", "tensorflow-serving-api"),
        *("uvicorn", "httptools", "uvloop"),
        *("jiter>=0.5", "orjson>=3.9", "prometheus-client>=0.23"),
    ],
    "tflite": ["ai-edge-litert>=2.5"],
    "onnx": ["tf2onnx>=1.17", "onnxruntime"],
    "text": ["tensorflow-text>=2.22"],
    "checkpoints": ["orbax-checkpoint", "safetensors"],
    "iree": ["iree-base-compiler", "iree-base-runtime"],
    "examples": [
        *("huggingface_hub", "safetensors", "tokenizers>=1", "scikit-image", "pillow"),
        *("keras>=3", "optax"),
    ],
}
EXTRAS["examples"] += EXTRAS["serve"] + EXTRAS["text"]  # they end by serving their models
FEATURES = sorted({name for names in EXTRAS.values() for name in names})
LIBRARIES = ["flax", "equinox", "diffrax", "optimistix", "lineax"]
EXTRAS["bench"] = [*FEATURES, *LIBRARIES, "tf2jax", "fastapi", "matplotlib", "py-cpuinfo"]
EXTRAS["test"] = [
    *FEATURES,
    *LIBRARIES,
    *("dm-haiku", "jraph", "numpyro", "mujoco-mjx"),
    *("pytest", "pytest-xdist", "pytest-cov", "hypothesis", "ruff", "mypy", "uv"),
    "import-linter",
    *("psutil", "pyyaml", "check-jsonschema", "kubernetes-validate"),
]

setup(
    name="jax2tf",
    version="0.1.0",
    description="Convert JAX to TensorFlow, call TensorFlow from JAX, and serve the result.",
    license="Apache-2.0",
    python_requires=">=3.14,<3.15",  # TensorFlow has no build for 3.15
    # mypy cannot follow the import hook of an editable install, so that install adds a folder to
    # the path instead. The folder holds nothing but a link to jax2tf/.
    package_dir={"": ".editable", **FOLDERS},
    options={"editable_wheel": {"mode": "compat"}},
    packages=sorted(
        {
            *FOLDERS,
            *(f"{name}.{sub}" for name, path in FOLDERS.items() for sub in find_packages(path)),
        }
    ),
    package_data={"jax2tf": ["py.typed", "__init__.pyi"]},
    install_requires=[
        "tensorflow>=2.22",
        "jax>=0.12.1,<0.13",
        "jaxlib>=0.12.1,<0.13",
        "numpy<2.6",  # TensorFlow 2.22 cannot import 2.6
        "ml_dtypes",
        "absl-py",
        "filelock>=3.30",
        "lazy-loader>=0.4",
    ],
    extras_require=EXTRAS,
    entry_points={"console_scripts": ["jax2tf = jax2tf._cli:main"]},
)
