"""A rank's part of a tensor, and statistics that are computed where the parts lie. No backend is known here."""

from disttrain.shards.place import Place, Shard, blocks, boxes, copy_part, locate, whole_shard

__all__ = ["Place", "Shard", "blocks", "boxes", "copy_part", "locate", "whole_shard"]
