"""Event payloads and who subscribes: the only part of `shared` that knows the business."""
