"""Detection metrics, computed from tables of detections and ground-truth boxes."""
