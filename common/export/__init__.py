"""Our models in other tools' formats, each checked against PyTorch."""
