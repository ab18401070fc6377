"""SmolVLA (Shukor et al., 2025): a vision-language model with an action expert, and the checkpoints of it."""
