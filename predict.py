"""Apply a saved linear model to a data file.

Usage: python predict.py outputs/.../model.pt new.svm -o predictions.csv
"""

from lightning_qn.cli.predict import main

if __name__ == "__main__":
    main()
