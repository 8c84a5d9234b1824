"""Model inspection: additive components, gradients, equations and the text summary."""
