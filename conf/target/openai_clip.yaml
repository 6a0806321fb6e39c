layout: openai_clip
