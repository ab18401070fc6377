"""Fine-tuning a saved policy for a robot that one YAML file describes."""
