# Sized for a laptop CPU. The paper's batch of 128 would leave only 32 steps.
scale: quick
lr: # by optimizer, dataset and family
  sgd:
    cifar10: &cifar {ViT: 0.0001, other: 0.001} # in so short a run, 0.001 is too high for a ViT
    cifar100: *cifar
    # For small directories. The ResNets' checkpoints learn slowly at 0.001.
    folder: {ViT: 0.0001, ResNet: 0.05, BiT: 0.001, IG: 0.001, SWSL: 0.001, ConvNeXt: 0.001, other: 0.01}
  adamw: {ViT: 0.00003, ResNet: 0.001, other: 0.0001}
epochs: {cifar10: 2, cifar100: 2, folder: auto} # two epochs of a small folder are a few steps
batch_size: 16
train_images: {cifar10: 2000, cifar100: 5000, folder: 2000} # 50 of each CIFAR-100 class
outlier_images: 500
corruptions: regenerated
corrupted_images: 200
