# For tests only: two tiny networks on scikit-learn's digits, whichever model is named.
scale: smoke
images: all
draws: 200
