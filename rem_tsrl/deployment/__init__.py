"""Trained policies: acting, guards, simulation and ONNX export."""
