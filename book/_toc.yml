format: jb-book
root: index
parts:
  - caption: The study
    chapters:
      - file: verdicts
        title: The verdicts
      - file: scorecard
        title: The scorecard
      - file: imagenet_shift
        title: Distribution shift
      - file: imagenet_o
        title: OOD detection and AUPR
      - file: cifar_finetune
        title: Fine-tuning on CIFAR
      - file: finetune_dynamics
        title: What fine-tuning forgets
      - file: embeddings
        title: Embeddings of OOD samples
      - file: parameter_count
        title: Parameter count
  - caption: Beyond the paper
    chapters:
      - file: preprocessing
        title: Preprocessing
      - file: better_tools
        title: Temperature scaling and OOD scores
  - caption: Your own model
    chapters:
      - file: tutorial
      - file: new_study
        title: A new study
      - file: your_model
      - file: checkpoints
      - file: scoring
      - file: your_files
      - file: audit
        title: An audit, by example
      - file: api
  - caption: Reference
    chapters:
      - file: background
      - file: metrics
      - file: methods
      - file: departures
      - file: glossary
  - caption: The manual
    chapters:
      - file: running
      - file: finetuning
      - file: datasets
      - file: reproduce
      - file: records
      - file: checks
      - file: speed
