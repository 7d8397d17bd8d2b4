"""Running on several ranks: their rendezvous, collectives and failures."""
