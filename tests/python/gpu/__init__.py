"""Every test of a CUDA path. The GPU kit runs this folder, on the CPU where there is no GPU.

The kit has torch, transformers, accelerate, `judges` and `fixtures/hf`: no Megatron, and no binary.
"""
