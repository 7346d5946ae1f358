"""Try a launch on a tiny random model, with its own data, reward, algorithm, engine and devices."""
