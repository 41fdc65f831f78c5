"""The command line and `anchordet.run`. A command is a module with a function `run(request)`."""

COMMANDS = {  # name: (summary, example arguments)
    "check": ("Validate a dataset; with a model, also list its likely label errors.", "data.root=my/photos"),
    "train": ("Train a detector; without data.root, on a demo dataset.", "data.root=my/photos minutes=5"),
    "evaluate": ("Score a model or result files, and report the errors.", "ckpt=RUN/checkpoints/last.ckpt"),
    "predict": (
        "Detect objects in an image, a directory, a glob, a video or a stream.",
        "ckpt=RUN/checkpoints/last.ckpt source=photo.jpg",
    ),
    "export": ("Write an ONNX file and a shareable checkpoint.", "ckpt=RUN/checkpoints/last.ckpt"),
}
