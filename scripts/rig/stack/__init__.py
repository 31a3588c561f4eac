"""The GPU's model runner on a CPU, with drafters, ranks and connectors."""
