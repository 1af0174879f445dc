"""How each framework takes part in `trainhooks run`. Importing these modules imports no framework."""
