"""TensorBoard, served from this process, with each run labelled by what differs."""
