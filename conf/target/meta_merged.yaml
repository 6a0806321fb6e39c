layout: meta_merged
