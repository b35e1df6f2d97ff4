"""Device detection, and backbone inference with torch or OpenVINO."""
