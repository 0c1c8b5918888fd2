"""The control API: gRPC, from `control.proto`."""
