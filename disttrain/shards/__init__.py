"""A rank's part of a tensor, and statistics that are computed where the parts lie. No backend is known here."""

from disttrain.shards.spec import Shard, ShardSpec, blocks, boxes, copy_part, locate, whole_shard

__all__ = ["Shard", "ShardSpec", "blocks", "boxes", "copy_part", "locate", "whole_shard"]
