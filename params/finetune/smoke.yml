# For tests only: a tiny ViT and a tiny BiT on scikit-learn's digits, whichever model is named.
scale: smoke
lr: {sgd: {ViT: 0.01, other: 0.1}, adamw: 0.001}
epochs: 5
batch_size: 16
train_images: all
outlier_images: all
corruptions: regenerated
corrupted_images: 100
