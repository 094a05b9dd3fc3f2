"""The risk model of a whole frame: fitting every group, the `Model`, and its file."""
