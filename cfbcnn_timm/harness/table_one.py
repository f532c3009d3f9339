"""The paper's Table I."""

from typing import NamedTuple

IMAGE_SIZE = 150


class PaperResult(NamedTuple):
    fine_top1: float
    million_parameters: int


TABLE_ONE = {
    "linear_vgg16": PaperResult(72.11, 138),
    "linear_resnet50": PaperResult(75.63, 26),
    "linear_inception_v3": PaperResult(78.26, 25),
    "bcnn_vgg16": PaperResult(77.82, 266),
    "bcnn_resnet50": PaperResult(80.15, 52),
    "cfbcnn_vgg16": PaperResult(80.21, 266),
    "cfbcnn_resnet50": PaperResult(85.33, 52),
}
