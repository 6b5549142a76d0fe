"""Lightning's Trainer and Fabric, under either of the names that it is published with."""
