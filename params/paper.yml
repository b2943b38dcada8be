# Everything as published: every image of every set.
scale: paper
images: all
draws: 2000
