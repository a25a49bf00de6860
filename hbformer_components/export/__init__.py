"""Export of a bundle for the MONAI model zoo, with TorchScript and ONNX."""
