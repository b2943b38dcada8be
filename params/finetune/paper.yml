# The paper's recipe. It leaves the batch size open.
scale: paper
lr: # by optimizer, dataset and family
  sgd:
    cifar10: published # the paper's rate for the checkpoint, and 0.001 for other models
    cifar100: published
    # For small directories. The ResNets' checkpoints learn slowly at 0.001.
    folder: {ViT: 0.0001, ResNet: 0.05, BiT: 0.001, IG: 0.001, SWSL: 0.001, ConvNeXt: 0.001, other: 0.01}
  adamw: {ViT: 0.00003, ResNet: 0.001, other: 0.0001}
epochs: 60
batch_size: {cifar10: 128, cifar100: 128, folder: 16} # 128 leaves a small directory too few steps
train_images: all
outlier_images: all
corruptions: official
corrupted_images: all
