layout: codegeex
