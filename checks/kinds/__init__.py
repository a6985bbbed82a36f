"""One module for each kind of claim: its keys, inputs, deciding check and figure."""
