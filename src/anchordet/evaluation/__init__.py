"""From a model or from result files to scores."""
