"""An ONNX file: plain ops, through tf2onnx, checked in ONNX Runtime."""
