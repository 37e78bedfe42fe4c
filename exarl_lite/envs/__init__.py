"""Loading envs, turning their spaces into arrays, and stepping them safely."""
