"""Our models in other tools' formats: diffusers' folders, ONNX files and model cards."""
