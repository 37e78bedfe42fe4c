"""How a run from logs alone ends: it chooses a policy by an estimate, and reports that."""
