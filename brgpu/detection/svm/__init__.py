"""The paper's rankers: an SVM for each class and task, on histograms of visual words."""
