"""`save_tflite`: plain ops, through TensorFlow's converter, checked in LiteRT."""
