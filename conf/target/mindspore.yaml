layout: mindspore
