"""Data as a user of torchvision has it."""

import torch


class Samples(torch.utils.data.Dataset):
    """The boxes of a `brgpu.Dataset` whose classes have `labels`, and no names."""

    def __init__(self, data, labels):
        self.data = data.only(list(labels))
        self.labels = labels

    def __len__(self):
        return len(self.data)

    def __getitem__(self, row):
        image, _ = self.data[row]
        entry = self.data.entries[row]
        labels = torch.tensor([self.labels[name] for name in entry.names], dtype=torch.int64)
        return image, {"boxes": entry.boxes, "labels": labels}


def as_columns(batch):
    """The collate function of torchvision's detection scripts."""
    return tuple(zip(*batch, strict=True))
