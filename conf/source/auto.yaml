layout: auto
