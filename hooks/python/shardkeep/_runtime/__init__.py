"""What a keeper does between the script's calls: it follows steps and serves other ranks."""
