# Sized for a laptop CPU: a seeded subset of each official set. The stand-in sets run whole.
scale: quick
images: 1000
draws: 2000
