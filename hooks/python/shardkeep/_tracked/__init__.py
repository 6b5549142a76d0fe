"""One class for each kind of object that a keeper tracks."""
