layout: meta
