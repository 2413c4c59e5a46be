"""Record, convert and evaluate reinforcement-learning episodes with Apache Beam."""
