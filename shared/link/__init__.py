"""How hidden states cross between the sites."""
