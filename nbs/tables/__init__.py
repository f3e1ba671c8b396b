"""The papermill notebooks and the published figures they are compared with."""
