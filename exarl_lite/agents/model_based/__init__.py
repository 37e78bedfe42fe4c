"""ModelBased: it learns a model of the env, and trains its policy in that model."""
