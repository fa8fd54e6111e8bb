format: jb-book
root: book/index
parts:
  - caption: The paper
    chapters:
      - file: notebooks/01_idea
      - file: notebooks/02_comparison
      - file: notebooks/03_bandwidth
      - file: notebooks/04_four_rooms
      - file: notebooks/05_exploration
      - file: notebooks/06_gaps
  - caption: Beyond the paper
    chapters:
      - file: notebooks/07_fair_fight
      - file: notebooks/08_real_tables
      - file: notebooks/15_new_classes
      - file: notebooks/09_never_stuck
      - file: notebooks/14_model_free
      - file: book/conclusion
  - caption: Using the library
    chapters:
      - file: notebooks/10_your_table
      - file: notebooks/16_your_classes
      - file: notebooks/11_your_network
      - file: notebooks/17_pretrained_models
      - file: notebooks/12_your_environment
      - file: notebooks/18_extending
      - file: book/limits
  - caption: Reference
    chapters:
      - file: book/api
      - file: notebooks/13_performance
      - file: book/run_times
      - file: book/contributing
      - file: book/bibliography
