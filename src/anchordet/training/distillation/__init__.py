"""Learning from a teacher: feature distillation and pseudo-labels."""
